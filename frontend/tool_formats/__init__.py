"""The formats in which models call tools. Each owns its prompt, its parser and its grammar."""
