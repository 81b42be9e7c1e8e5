"""From a file's own operations to ours. Nothing after this knows where a graph came from."""
