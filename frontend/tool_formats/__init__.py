"""The formats in which models call tools. Each owns its syntax, its grammar and any prompt."""
