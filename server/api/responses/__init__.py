"""POST /v1/responses: OpenAI's Responses, and Open Responses."""
