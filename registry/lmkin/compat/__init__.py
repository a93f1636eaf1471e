"""Every repair of another library and every use of its private parts, each with the version that needs it."""
