"""Conversations: their messages, chat templates, and the spans that are trained."""
