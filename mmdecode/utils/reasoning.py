"""The answers of models that think aloud first."""


def without_reasoning(text: str) -> str:
    """What follows the reasoning, which is nothing if that was cut off. The opening tag is often in the prompt."""
    _, closing, answer = text.rpartition("</think>")
    answer, opening, _ = answer.partition("<think>")
    return answer.strip() if closing or opening else answer
