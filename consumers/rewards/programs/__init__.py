"""The reward `unit_tests`: a response is a program, and its row says how to test it."""
