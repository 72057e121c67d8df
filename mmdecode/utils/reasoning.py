"""The answers of models that think aloud first."""

END_OF_REASONING = "</think>"


def without_reasoning(text: str) -> str:
    """What follows the reasoning, which is nothing if that was cut off. The opening tag is often in the prompt."""
    _, closing, answer = text.rpartition(END_OF_REASONING)
    answer, opening, _ = answer.partition("<think>")
    return answer.strip() if closing or opening else answer
