"""The experiment file: its schema, its layers and its errors."""
