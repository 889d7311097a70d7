"""PyTorch, eager or compiled, with its fused LSTM and fused Adam. On a GPU it has cuDNN, TF32 and CUDA graphs."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from experiments.peers.protocol import PARITY_EXAMPLE_COUNT, Arrays, Workload, serve_timing


def make_linear(arrays: Arrays, name: str) -> nn.Linear:
    layer = nn.Linear(*arrays[f"{name}.kernel"].shape, bias=f"{name}.bias" in arrays)
    return load_weights(layer, arrays[f"{name}.kernel"].T, arrays.get(f"{name}.bias"))


def load_weights(layer: nn.Module, weight: np.ndarray, bias: np.ndarray | None) -> nn.Module:
    layer.load_state_dict({"weight": torch.tensor(weight)} | ({} if bias is None else {"bias": torch.tensor(bias)}))
    return layer


def make_convolution(arrays: Arrays, name: str) -> nn.Module:
    kernel = arrays[f"{name}.kernel"].reshape(3, -1, len(arrays[f"{name}.bias"]))
    return load_weights(nn.Conv1d(*kernel.shape[1:], 3, padding=1), kernel.T, arrays[f"{name}.bias"])


class CAELSTM(nn.Module):
    def __init__(self, arrays: Arrays, as_products: bool) -> None:
        """`as_products` writes the convolutions as matrix products, as this package does."""
        super().__init__()
        self.as_products = as_products
        self.encoder = nn.ModuleList(
            (make_linear if as_products else make_convolution)(arrays, f"encoder_{n}") for n in "12"
        )
        self.decoder, self.attention, self.head = (
            nn.ModuleList(make_linear(arrays, f"{part}_{n}") for n in "12") for part in ("decoder", "attention", "head")
        )
        inputs, gates = arrays["lstm.input.kernel"].shape
        self.lstm = nn.LSTM(inputs, gates // 4, batch_first=True)
        forget = np.repeat(np.float32([0, 1, 0, 0]), gates // 4)
        weights = arrays["lstm.input.kernel"].T, arrays["lstm.recurrent"].T, arrays["lstm.input.bias"], forget
        self.lstm.load_state_dict(dict(zip(self.lstm.state_dict(), map(torch.tensor, weights))))

    def convolve_and_pool(self, layer: nn.Module, inputs: Tensor) -> Tensor:
        if self.as_products:
            even, odd = functional.pad(inputs, (0, 0, 1, 1)).unflatten(1, (-1, 2)).unbind(2)
            patches = [even[:, :-1] + odd[:, :-1], odd[:, :-1] + even[:, 1:], even[:, 1:] + odd[:, 1:]]
            return layer(torch.cat(patches, dim=2) / 2)
        return functional.avg_pool1d(layer(inputs.transpose(1, 2)), 2).transpose(1, 2)

    def encode(self, windows: Tensor) -> Tensor:
        if self.training:
            noise = torch.rand(len(windows), windows.shape[1] + 1, windows.shape[2]) - 0.5
            windows = windows + 0.5 * noise[:, 1:] + 0.7 * noise[:, :1]
        sharpened = windows + 4 * (windows - windows.mean(1, keepdim=True))
        padded = functional.pad(sharpened, (0, 0, -windows.shape[1] % 4, 0))
        return self.convolve_and_pool(self.encoder[1], self.convolve_and_pool(self.encoder[0], padded).relu())

    def compute_penalty(self, code: Tensor, windows: Tensor) -> Tensor:
        hidden = self.decoder[0](code).reshape(len(code), 2 * code.shape[1], -1).relu()
        reconstruction = self.decoder[1](hidden).reshape(len(code), 4 * code.shape[1], -1)
        return 0.1 * functional.mse_loss(reconstruction[:, -windows.shape[1] :], windows)

    def predict_rul(self, states: Tensor) -> Tensor:
        weights = self.attention[1](self.attention[0](states).tanh()).softmax(1)
        hidden = self.head[0](torch.cat([states[:, -1], (weights * states).sum(1)], dim=1)).relu()
        return 1.1 * (self.head[1](functional.dropout(hidden, 0.4, self.training))[:, 0] + 0.5).sigmoid()


class Fisher(nn.Module):
    def __init__(self, arrays: Arrays) -> None:
        super().__init__()
        self.encoder, self.decoder = (
            nn.Sequential(make_linear(arrays, f"{part}_hidden"), nn.ReLU(), make_linear(arrays, f"{part}_output"))
            for part in ("encoder", "decoder")
        )
        self.prior = nn.ParameterList(
            torch.tensor(arrays[f"prior_{name}"]) for name in ("logits", "means", "log_variances")
        )

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_variance = self.encoder(x).chunk(2, dim=-1)
        return mean, 6 * (log_variance / 6).tanh()

    def compute_log_components(self, z: Tensor) -> Tensor:
        logits, means, log_variances = self.prior
        return logits.log_softmax(0) + compute_normal_logpdf(z[:, None], means, 6 * (log_variances / 6).tanh())

    def compute_autograd_loss(self, x: Tensor, noise: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        mean, log_variance = self.encode(x)
        z = mean + (log_variance / 2).exp() * noise
        error = (x - self.decoder(z)).square().sum(1)
        posterior = compute_normal_logpdf(z, mean, log_variance).sum()
        joint = self.compute_log_components(z).logsumexp(1).sum() - error.sum() / 2
        (mismatch,) = torch.autograd.grad(posterior - joint, z, create_graph=True)
        # The gradient in x with z held fixed, as the product of the encoder's Jacobian and these two parts.
        cotangents = (z - mean) * (-log_variance).exp(), (noise.square() - 1) / 2
        (sensitivity,) = torch.autograd.grad((mean, log_variance), x, cotangents, create_graph=True)
        return (mismatch.square().sum(1) + error + sensitivity.square().sum(1)) / 2

    def compute_analytic_loss(self, x: Tensor, noise: Tensor) -> Tensor:
        """Computes the scores analytically, since torch.compile cannot differentiate twice."""
        hidden = self.encoder[0](x)
        mean, raw = self.encoder[2](hidden.relu()).chunk(2, dim=-1)
        squashed = (raw / 6).tanh()
        deviation = (3 * squashed).exp()
        z = mean + deviation * noise
        inner = self.decoder[0](z)
        error = x - self.decoder[2](inner.relu())
        decoder = (error @ self.decoder[2].weight * (inner > 0)) @ self.decoder[0].weight
        component_scores = (self.prior[1] - z[:, None]) * (-6 * (self.prior[2] / 6).tanh()).exp()
        prior = (self.compute_log_components(z).softmax(1)[..., None] * component_scores).sum(1)
        cotangents = torch.cat([noise / deviation, (noise.square() - 1) / 2 * (1 - squashed.square())], dim=1)
        sensitivity = (cotangents @ self.encoder[2].weight * (hidden > 0)) @ self.encoder[0].weight
        return sum(part.square().sum(1) for part in (noise / deviation + prior + decoder, error, sensitivity)) / 2


def compute_normal_logpdf(value: Tensor, mean: Tensor, log_variance: Tensor) -> Tensor:
    return -((value - mean).square() * (-log_variance).exp() + log_variance + math.log(2 * math.pi)).sum(-1) / 2


def capture_graph(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Records the function's kernels as one CUDA graph, whose replay costs Python nothing."""
    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        for _ in range(3):  # compiling and cuDNN's choice of kernels cannot be recorded
            function()
    torch.cuda.current_stream().wait_stream(side_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def make_epoch_function(
    model: nn.Module, loss: Callable[[Tensor], Tensor], example_count: int, batch: int, graphed: bool
) -> Callable[[], float]:
    """Returns a function that trains for one epoch."""
    parameters = list(model.parameters())
    optimizer = torch.optim.Adam(parameters, 1e-3, fused=True, capturable=graphed)
    rows = torch.zeros(batch, dtype=torch.long)

    def step() -> Tensor:
        optimizer.zero_grad()
        value = loss(rows)
        value.backward()
        nn.utils.clip_grad_norm_(parameters, 10.0, foreach=True)
        optimizer.step()
        return value.detach()

    take_step = capture_graph(step) if graphed else step

    def epoch() -> float:
        for batch_indices in torch.randperm(-(-example_count // batch) * batch).remainder(example_count).split(batch):
            rows.copy_(batch_indices)
            value = take_step()
        return value.item()  # waits for a GPU

    return epoch


def allow_tf32(allowed: bool) -> None:
    """JAX multiplies in TF32 on a GPU by default, so PyTorch may too, once their outputs have been compared."""
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


def build_workload(key: str, variant: str, arrays: Arrays) -> Workload:
    on_gpu = torch.cuda.is_available()
    compiled, graphed = "compiled" in variant, "graphed" in variant
    maybe_compile = torch.compile if compiled else lambda function: function
    if on_gpu:
        torch.set_default_device("cuda")
        torch.backends.cudnn.benchmark = True
        allow_tf32(False)
    data = {name: torch.tensor(arrays[name]) for name in arrays}

    if key == "fisher":
        fisher, normal = Fisher(arrays), data["normal"]
        losses = fisher.compute_analytic_loss if compiled or graphed else fisher.compute_autograd_loss
        outputs = losses(normal[:PARITY_EXAMPLE_COUNT], data["noise"]).detach().cpu().numpy()
        allow_tf32(on_gpu)
        fisher_loss = maybe_compile(lambda rows: losses(normal[rows], torch.randn(16, 2)).mean())
        return make_epoch_function(fisher, fisher_loss, len(normal), 16, graphed), outputs

    model, sample = CAELSTM(arrays, "products" in variant).eval(), data["windows"][:PARITY_EXAMPLE_COUNT]
    with torch.no_grad():
        code = model.encode(sample)
        outputs = np.append(model.predict_rul(model.lstm(code)[0]).cpu(), model.compute_penalty(code, sample).item())
    allow_tf32(on_gpu)
    # torch.compile does not enter nn.LSTM, so the parts around it are compiled.
    encode, predict_rul, penalty = map(maybe_compile, (model.encode, model.predict_rul, model.compute_penalty))

    if key == "caelstm_inference":
        parts = data["test_windows"].split(len(data["test_windows"]) if on_gpu else 512)

        @torch.inference_mode
        def predict() -> Tensor:
            return torch.cat([predict_rul(model.lstm(encode(part))[0]) for part in parts])

        run = capture_graph(predict) if graphed else predict
        return lambda: run().cpu(), outputs

    def loss(rows: Tensor) -> Tensor:
        windows = data["windows"][rows]
        code = encode(windows)
        return functional.mse_loss(predict_rul(model.lstm(code)[0]), data["targets"][rows]) + penalty(code, windows)

    batch = int(key.removeprefix("caelstm_batch"))
    return make_epoch_function(model.train(), loss, len(data["windows"]), batch, graphed), outputs


if __name__ == "__main__":
    serve_timing(lambda *arguments: functools.partial(build_workload, *arguments))
