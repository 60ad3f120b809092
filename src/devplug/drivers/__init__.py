"""The built-in plugins. They use the same contract as any other."""
