"""An OpenAI-compatible server for one model. It uses only the names that `powerinfer2` exports."""
