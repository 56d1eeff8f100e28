"""The recurrent layers of hybrid and state-space models. docs/internals/recurrent.md follows a token through them."""
