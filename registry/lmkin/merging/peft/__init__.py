"""Planning and verifying the merge of a peft adapter."""
