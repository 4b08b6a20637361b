"""Serves one model in OpenAI's and Anthropic's APIs. It uses only what `powerinfer2` exports."""
