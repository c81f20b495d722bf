"""A chat template: rendering it, probing it, and reshaping messages for it."""
