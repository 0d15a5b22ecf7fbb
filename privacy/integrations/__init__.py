"""The engine inside other libraries' loops and idioms."""
