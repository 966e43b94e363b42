"""From a name, a file or a Python object to an env with Gymnasium's current API."""
