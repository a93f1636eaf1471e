"""All that is known of the GGUF file, for reading and for writing. What plugins know of it comes in as arguments."""
