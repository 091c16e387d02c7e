"""`truestep export --format gguf`: converts with llama.cpp's own tools, and checks the file in its server."""
