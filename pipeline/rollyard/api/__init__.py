"""What `import rollyard` offers, and the command line calls."""
