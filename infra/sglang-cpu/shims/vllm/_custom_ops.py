def rotary_embedding(*arguments: object) -> None:
    raise NotImplementedError("SGLang imports this kernel on a CPU, but uses its own torch code there")
