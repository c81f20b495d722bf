"""Where guesses come from: calls' skeletons, copied text and drafts, and how often each is right."""
