"""What people read: one document model, rendered for the terminal, Markdown and HTML."""
