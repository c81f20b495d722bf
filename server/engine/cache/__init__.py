"""What a sequence has computed: its state, shared prefixes, and the disk tier."""
