"""The exported policy, which every algorithm of a single agent shares."""
