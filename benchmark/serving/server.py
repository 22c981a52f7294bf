"""An engine's server on loopback, started by a command from the docs. The tests use it too."""

import contextlib
import gzip
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

HOST = "127.0.0.1"
ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
# The engines then neither report usage nor look for an outside address of this machine.
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": HOST,
    "SGLANG_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
SWITCH = "DECODEOPS=1"
Plugin = Literal["switch", "flags"] | None  # How the plugin is turned on, if at all


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]  # Of the tokens, if they were asked for


class Server(ABC):
    """It starts in the background. DECODEOPS_SERVER_FLAGS may hold more flags that this machine needs."""

    name: ClassVar[str]

    def __init__(
        self,
        model: Path,
        folder: Path,
        flags: str = "",
        *,
        plugin: Plugin,
        environment: dict[str, str] | None = None,
    ) -> None:
        with socket.create_server((HOST, 0)) as probe:
            self.port = probe.getsockname()[1]
        folder.mkdir(parents=True, exist_ok=True)
        self.log, self.traces = folder / "server.log", folder.resolve() / "traces"
        words = self._documented_command(model, plugin)
        words += shlex.split(f"--port {self.port} {self._own_flags()} {flags}")
        words += shlex.split(os.environ.get("DECODEOPS_SERVER_FLAGS", ""))
        self.command, self.environment = words, ENVIRONMENT | (environment or {})
        with self.log.open("w") as log:
            print(shlex.join(words), file=log, flush=True)
            self.process = subprocess.Popen(
                words,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | {"DECODEOPS": "0"} | self.environment,
                start_new_session=True,
            )

    def _documented_command(self, model: Path, plugin: Plugin) -> list[str]:
        """The page's command with the switch, or with this kind of model's flags. The model is another."""
        lines = (DOCS / f"{self.name}.md").read_text().splitlines()
        switched, *flagged = (line for line in lines if f"--host {HOST}" in line)
        is_quantized = "quantization_config" in json.loads((model / "config.json").read_text())
        commands = {
            "switch": f"env {switched}",
            "flags": flagged[is_quantized],
            None: switched.removeprefix(SWITCH),
        }
        words = shlex.split(commands[plugin], comments=True)
        return [str(model) if "/" in word else sys.executable if word == "python" else word for word in words]

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def wait_until_ready(self, seconds: float = 900) -> None:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self._request("GET", "/health")
                return
            time.sleep(0.25)
        raise RuntimeError(f"{self.name} did not start. Its log ends:\n{self.log.read_text()[-6000:]}")

    def kernels_of(self, work: Callable[[], object]) -> set[str]:
        """The names of the GPU kernels that ran meanwhile, by the engine's own profiler."""
        earlier = set(self.traces.rglob("*.json.gz"))
        self._request("POST", "/start_profile", self._profile_options())
        work()
        self._request("POST", "/stop_profile")
        paths = set(self.traces.rglob("*.json.gz")) - earlier
        traces = [json.loads(gzip.decompress(path.read_bytes())) for path in paths]
        events = [event for trace in traces for event in trace["traceEvents"]]
        return {event["name"] for event in events if event.get("cat") == "kernel"}

    def _request(self, method: str, path: str, body: object = None) -> bytes:
        with contextlib.closing(HTTPConnection(HOST, self.port, timeout=300)) as connection:
            content = None if body is None else json.dumps(body)
            connection.request(method, path, content, {"Content-Type": "application/json"})
            response = connection.getresponse()
            answer = response.read()
        if response.status != 200:
            raise OSError(f"{self.name} answered {path} with {response.status}: {answer[:500]!r}")
        return answer

    def _own_flags(self) -> str:
        return ""

    def _profile_options(self) -> dict[str, Any] | None:
        return None

    @staticmethod
    @abstractmethod
    def limits(requests: int, length: int, chunk: int, cache_tokens: int, token_bytes: int) -> str:
        """Flags that fix the batch, the prefill's chunk and the cache, so that servers can share a GPU."""

    @staticmethod
    @abstractmethod
    def graphs(batches: Sequence[int], drafts: int = 0) -> str:
        """Flags that capture decode graphs for these batch sizes alone."""

    @staticmethod
    @abstractmethod
    def speculation(drafts: int, draft_model: Path) -> tuple[str, dict[str, str]]:
        """Flags and variables with which every step verifies so many drafts, and accepts none."""

    @abstractmethod
    def generate(
        self, prompts: Sequence[list[int]], count: int, temperature: float = 0, *, logprobs: bool = False
    ) -> list[Answer]:
        """`count` tokens after each prompt, from one request."""

    @abstractmethod
    def score(self, prompt: list[int], tokens: list[int]) -> list[float]:
        """The log-probabilities of given tokens after a prompt, from a prefill."""


class FixedDrafts:
    """A proposer for vLLM that always drafts the same token, which random weights all but never choose."""

    TOKEN = 1234

    def __init__(self, vllm_config: Any) -> None:
        self._drafts = vllm_config.speculative_config.num_speculative_tokens

    def propose(self, sampled_token_ids: list[list[int]], *_: object, **__: object) -> list[list[int]]:
        return [[self.TOKEN] * self._drafts if sampled else [] for sampled in sampled_token_ids]

    def load_model(self, *_: object, **__: object) -> None:
        """There is none."""


class Vllm(Server):
    name = "vllm"

    @staticmethod
    def limits(requests: int, length: int, chunk: int, cache_tokens: int, token_bytes: int) -> str:
        return (
            f"--max-num-seqs {requests} --max-model-len {length} --max-num-batched-tokens {chunk} "
            f"--kv-cache-memory-bytes {cache_tokens * token_bytes} --gpu-memory-utilization 0.05"
        )

    @staticmethod
    def graphs(batches: Sequence[int], drafts: int = 0) -> str:
        return "--cudagraph-capture-sizes " + " ".join(str(batch * (1 + drafts)) for batch in batches)

    @staticmethod
    def speculation(drafts: int, draft_model: Path) -> tuple[str, dict[str, str]]:
        config = {
            "method": "custom_class",
            "model": f"{FixedDrafts.__module__}.{FixedDrafts.__name__}",
            "num_speculative_tokens": drafts,
        }
        paths = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(ROOT))))
        return f"--speculative-config {shlex.quote(json.dumps(config))}", {"PYTHONPATH": paths}

    def _own_flags(self) -> str:
        profiler = {"profiler": "torch", "torch_profiler_dir": str(self.traces), "ignore_frontend": True}
        profiler |= {"torch_profiler_with_stack": False, "torch_profiler_dump_cuda_time_total": False}
        return f"--generation-config vllm --profiler-config {shlex.quote(json.dumps(profiler))}"

    def _complete(self, **body: object) -> list[dict[str, Any]]:
        return json.loads(self._request("POST", "/v1/completions", body))["choices"]

    def generate(
        self, prompts: Sequence[list[int]], count: int, temperature: float = 0, *, logprobs: bool = False
    ) -> list[Answer]:
        choices = self._complete(
            prompt=prompts,
            max_tokens=count,
            temperature=temperature,
            logprobs=0 if logprobs else None,
            ignore_eos=True,
            return_token_ids=True,
        )
        return [Answer(c["token_ids"], c["logprobs"]["token_logprobs"] if logprobs else []) for c in choices]

    def score(self, prompt: list[int], tokens: list[int]) -> list[float]:
        (choice,) = self._complete(prompt=prompt + tokens, max_tokens=1, temperature=0, prompt_logprobs=0)
        entries = choice["prompt_logprobs"][len(prompt) :]
        return [entry[str(token)]["logprob"] for token, entry in zip(tokens, entries, strict=True)]


class Sglang(Server):
    name = "sglang"

    @staticmethod
    def limits(requests: int, length: int, chunk: int, cache_tokens: int, token_bytes: int) -> str:
        return (
            f"--max-running-requests {requests} --context-length {length} --chunked-prefill-size {chunk} "
            f"--max-total-tokens {cache_tokens} --mem-fraction-static 0.9"
        )

    @staticmethod
    def graphs(batches: Sequence[int], drafts: int = 0) -> str:
        return "--cuda-graph-bs-decode " + " ".join(map(str, batches))

    @staticmethod
    def speculation(drafts: int, draft_model: Path) -> tuple[str, dict[str, str]]:
        flags = (
            "--speculative-algorithm STANDALONE "
            f"--speculative-draft-model-path {shlex.quote(str(draft_model))} "
            f"--speculative-num-steps {drafts} --speculative-num-draft-tokens {drafts + 1} "
            "--speculative-eagle-topk 1 --speculative-attention-mode decode"
        )
        return flags, {"SGLANG_SIMULATE_ACC_LEN": "1"}

    def _profile_options(self) -> dict[str, Any]:
        return {"output_dir": str(self.traces), "with_stack": False}

    def _generate(
        self, prompts: Sequence[list[int]], count: int, temperature: float, **body: object
    ) -> list[Any]:
        sampling = {"max_new_tokens": count, "temperature": temperature, "ignore_eos": True}
        body |= {"input_ids": prompts, "sampling_params": sampling}
        return json.loads(self._request("POST", "/generate", body))

    def generate(
        self, prompts: Sequence[list[int]], count: int, temperature: float = 0, *, logprobs: bool = False
    ) -> list[Answer]:
        return [
            Answer(each["output_ids"], [x for x, *_ in each["meta_info"].get("output_token_logprobs", [])])
            for each in self._generate(prompts, count, temperature, return_logprob=logprobs)
        ]

    def score(self, prompt: list[int], tokens: list[int]) -> list[float]:
        start = len(prompt) - 1
        (answer,) = self._generate([prompt + tokens], 1, 0, return_logprob=True, logprob_start_len=start)
        return [x for x, *_ in answer["meta_info"]["input_token_logprobs"][-len(tokens) :]]


@contextlib.contextmanager
def side_by_side(servers: Iterable[Server]) -> Iterator[list[Server]]:
    """Gives them once all are ready, and ends them. From a generator, a failed start leaves none running."""
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(server) for server in servers]
        for server in started:
            server.wait_until_ready()
        yield started


SERVERS: dict[str, type[Server]] = {"vllm": Vllm, "sglang": Sglang}
