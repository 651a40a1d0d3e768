"""Who may call: tokens, roles, and protection from pages of other sites."""
