"""From configurations to finished folders: grouping runs into stacks and taking them through their rounds."""
