"""The texts of critiques and of requests to try again. Whatever is put into them stays text."""

from string import Formatter

from trl_ext import Prompt

REFINEMENT = (
    "{question}\n\n"
    "An earlier attempt at this question:\n{response}\n\n"
    "Feedback on that attempt:\n{critique}\n\n"
    "Write a new solution, step by step, that fixes any fault in the attempt. Do not mention the attempt or the "
    "feedback. End with the final answer, in the form that the question asks for."
)
_FIELDS = ("question", "response", "critique")


def check_template(template: str) -> str:
    fields = {field for _, field, _, _ in Formatter().parse(template) if field is not None}
    if not fields <= set(_FIELDS) or "critique" not in fields:
        raise ValueError("It must hold {critique}, and may hold {question} and {response}; write other braces twice")
    return template


def verdict(correct: bool, answer: str | None) -> str:
    text = "The attempt is correct." if correct else "The attempt is wrong."
    return text if answer is None else f"{text} The right final answer is {answer}."


def refinement_prompt(template: str, prompt: Prompt, response: str, critique: str) -> Prompt:
    """The prompt, with its question replaced by the template. In a chat, that is the last user message."""
    if isinstance(prompt, str):
        return template.format(question=prompt, response=response, critique=critique) + "\n\n"
    last = max((i for i, message in enumerate(prompt) if message["role"] == "user"), default=len(prompt) - 1)
    content = prompt[last]["content"]
    question = content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
    text = template.format(question=question, response=response, critique=critique)
    return [
        *prompt[:last],
        {"role": "user", "content": text if isinstance(content, str) else [{"type": "text", "text": text}]},
    ]
