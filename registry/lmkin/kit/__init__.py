"""For plugin authors: a package to start from, and the checks that every family passes."""
