"""Each role as a process: where its parts are wired together. A role loads only its own module."""
