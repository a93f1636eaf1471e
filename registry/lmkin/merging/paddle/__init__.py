"""Planning the merge of a PaddleNLP adapter."""
