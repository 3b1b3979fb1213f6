"""A language model on an OpenAI-compatible server, asked for one token and its log-probabilities."""

import asyncio
import functools
import math
import os
import re
from typing import Any

from vllm_prism.config.settings import API_KEY_VARIABLE, OperatorOptions
from vllm_prism.verifiers.judges.base import Judge, VerifierError
from vllm_prism.verifiers.prompt import TextPrompt

# The most that the protocol allows.
_TOP_LOGPROBS = 20
# The server would read these as control tokens. A zero-width space keeps them text.
_CONTROL = re.compile(r"<(?=[|\N{FULLWIDTH VERTICAL LINE}]|/?(?:s|think|role|\w+_of_turn)>)|\[(?=/?INST\])")
_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


class RemoteJudge(Judge):
    def __init__(self, options: OperatorOptions) -> None:
        super().__init__(options)
        # Not OPENAI_API_KEY, which must not go to just any server.
        self._key = os.environ.get(API_KEY_VARIABLE, "").strip()
        self._model = options.verifier_model
        self._extra_body: dict[str, Any] | None = _NO_THINKING

    @functools.cached_property
    def _client(self) -> Any:
        from openai import AsyncOpenAI

        # It tries again after a lost connection, a 408, 409, 429 or 5xx, when the server says to.
        return AsyncOpenAI(base_url=self._options.verifier_url, api_key=self._key or "none", timeout=None)

    async def _open(self) -> None:
        """The server may start later than the engine, so it is not asked anything yet."""
        if not (self._key.isascii() and self._key.isprintable()):
            raise VerifierError(f"{API_KEY_VARIABLE} holds characters that a header can't")
        self._client.chat.completions  # noqa: B018 (imported on first use, which takes a second)

    async def _close(self) -> None:
        await self._client.close()

    async def _score(self, prompt: TextPrompt, answers: list[str], is_final: bool) -> list[float]:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._score_one(prompt.message(answer))) for answer in answers]
        except ExceptionGroup as errors:
            raise self._explained(errors.exceptions[0]) from None
        return [task.result() for task in tasks]

    async def _score_one(self, message: str) -> float:
        async with self._turns, asyncio.timeout(self._options.verifier_timeout):
            reply = await self._complete(_CONTROL.sub("\\g<0>\N{ZERO WIDTH SPACE}", message))
        try:
            likeliest = [
                (own.token, float(own.logprob)) for own in reply.choices[0].logprobs.content[0].top_logprobs
            ]
        except (AttributeError, IndexError, TypeError):
            likeliest = []
        return _yes_probability(likeliest)

    async def _complete(self, message: str) -> Any:
        from openai import BadRequestError, UnprocessableEntityError

        request = functools.partial(
            self._client.chat.completions.create,
            model=self._model or await self._only_model(),
            messages=[{"role": "user", "content": message}],
            max_tokens=1,
            logprobs=True,
            top_logprobs=_TOP_LOGPROBS,
        )
        if self._extra_body:
            try:
                return await request(extra_body=self._extra_body)
            except (BadRequestError, UnprocessableEntityError):
                pass  # That field is not the protocol's, and some servers refuse it.
        reply = await request()
        self._extra_body = None
        return reply

    async def _only_model(self) -> str:
        names = [model.id for model in (await self._client.models.list()).data]
        if len(names) != 1:
            raise VerifierError(f"the server has {len(names)} models; name one with verifier_model")
        self._model = names[0]
        return names[0]

    def _explained(self, error: Exception) -> VerifierError:
        from openai import AuthenticationError, PermissionDeniedError

        if isinstance(error, TimeoutError):
            return self._too_slow()
        # Such a reply may quote part of the key.
        if isinstance(error, AuthenticationError | PermissionDeniedError):
            return VerifierError(f"the server answered {error.status_code}; check {API_KEY_VARIABLE}")
        message = str(error) if isinstance(error, VerifierError) else f"{type(error).__name__}: {error}"
        return VerifierError(message.replace(self._key, "[key]") if self._key else message)


def _yes_probability(likeliest: list[tuple[str, float]]) -> float:
    """The likeliest spelling of Yes against that of No. One that is not listed counts as the last that is."""
    if not likeliest or any(math.isnan(logprob) for _, logprob in likeliest):
        raise VerifierError("the server's reply has no log-probabilities")
    yes, no = (
        [logprob for token, logprob in likeliest if token.strip().lower() == word] for word in ("yes", "no")
    )
    if not (yes or no):
        raise VerifierError(f"neither Yes nor No is among its likeliest tokens, such as {likeliest[0][0]!r}")
    last = min(logprob for _, logprob in likeliest)
    if len(likeliest) == 1:
        # All that is known of the other word is that it has at most the rest of the probability.
        last = math.log(max(-math.expm1(last), 1e-30))
    return (1 + math.tanh((max(yes, default=last) - max(no, default=last)) / 2)) / 2
