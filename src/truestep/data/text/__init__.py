"""From rows to tokens: chat templates and tokenizing."""
