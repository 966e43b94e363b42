"""The exported policy, which every algorithm shares, and its evaluation."""
