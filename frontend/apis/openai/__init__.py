"""OpenAI's API, with the extensions of vLLM that clients rely on."""
