"""One step of training: the losses, their gradients and the update."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from transom.errors import TransomError
from transom.nn import Model, RoutingPolicy
from transom.training.corpus import Examples
from transom.training.guard import Guard
from transom.training.settings import TrainingSettings

POLICY_KEYS = {"noise", "jitter", "random_second", "capacity_factor", "drop"}
MOMENTS = ("exp_avg", "exp_avg_sq")


class DivergedError(TransomError):
    """The loss, a gradient or a weight is no longer a number."""


class Learner:
    """A step's batch comes in parts. Each loss and statistic is a plain sum over them, divided by a global count."""

    def __init__(self, model: Model, settings: TrainingSettings) -> None:
        """`settings` has its defaults and `steps` filled in, and a precision other than auto."""
        self.model, self.settings, self.steps_done = model, settings, 0
        self.parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.policy = RoutingPolicy(**settings.router.model_dump(include=POLICY_KEYS))
        self.guards = {
            layer: Guard(settings.guard, model.config.layers[layer].experts, router.top_k)
            for layer, router in model.routers.items()
            if settings.guard.enabled
        }
        decayed = {name for name in self.parameters if "norm" not in name and not name.endswith(".bias")}
        groups = [
            {"params": [p for name, p in self.parameters.items() if (name in decayed) == decays], "weight_decay": decay}
            for decays, decay in ((True, settings.weight_decay), (False, 0.0))
        ]
        self.optimiser = torch.optim.AdamW(groups, betas=(settings.beta1, settings.beta2), fused=True)
        for weight in self.parameters.values():  # made now, so that a saved state can be copied into them
            moments = {moment: torch.zeros_like(weight) for moment in MOMENTS}
            self.optimiser.state[weight] = moments | {"step": torch.zeros((), device=weight.device)}

    def state(self) -> dict[str, Tensor]:
        """Every tensor that training changes, by the whole model's names. Writing into them restores a run."""
        state = {
            f"model.{name}": tensor for name, tensor in (self.parameters | dict(self.model.named_buffers())).items()
        }
        for name, weight in self.parameters.items():
            state |= {f"adam.{name}.{key}": tensor for key, tensor in self.optimiser.state[weight].items()}
        for layer, guard in self.guards.items():
            state |= {f"guard.{layer}.{key}": tensor for key, tensor in guard.state().items()}
        return {name: tensor.detach() for name, tensor in state.items()}

    def step(self, parts: Sequence[Examples]) -> dict[str, Any]:
        """Learn from one batch, and return its metrics. If it is not finite, nothing changes."""
        sums, norm = self.accumulate(parts), self._gradient_norm()
        if not all(value.isfinite().all() for value in (norm, *sums.values())):
            raise DivergedError(f"the loss or its gradient is not finite at step {self.steps_done + 1}")
        if 0 < self.settings.clip < norm:
            torch.nn.utils.clip_grads_with_norm_(self.parameters.values(), self.settings.clip, norm)
        self.steps_done += 1
        rate = learning_rate(self.settings, self.steps_done)
        for group in self.optimiser.param_groups:
            group["lr"] = rate
        self.optimiser.step()
        self.optimiser.zero_grad()
        row = {"step": self.steps_done, "loss": sums["loss"].item(), "learning_rate": rate, "grad_norm": norm.item()}
        return row | self._balance(sums)

    def accumulate(self, parts: Sequence[Examples]) -> dict[str, Tensor]:
        """Add the batch's gradient to the parameters', and return its statistics: `loss`, and `<name>.<layer>`."""
        router, layers = self.settings.router, list(self.model.routers)
        targets = max(sum(part.target_count for part in parts), 1)
        tokens, first = sum(len(part.targets) for part in parts), 0
        sums: defaultdict[str, Any] = defaultdict(int)
        self.model.train()
        for part in parts:
            self._set_policies(first)
            first += len(part.targets)
            with self._computing():
                loss, routings = self.model.loss(*part)
            share, objective = len(part.targets) / tokens, loss / targets
            sums["loss"] += objective.detach()
            for layer, routing in zip(layers, routings, strict=True):
                means = {"balance_loss": routing.balance_loss, "z_loss": routing.z_loss, "entropy": routing.entropy}
                penalty = sum(
                    weight * means[key] for key in ("balance_loss", "z_loss") if (weight := getattr(router, key))
                )
                if layer in self.guards:
                    penalty = penalty + self.guards[layer].loss(routing)
                objective = objective + penalty * share / len(layers)
                totals = {"counts": routing.counts, "preferred": routing.preferred_counts, "dropped": routing.dropped}
                for key, value in (totals | {key: share * mean.detach() for key, mean in means.items()}).items():
                    sums[f"{key}.{layer}"] += value
            objective.backward()
        return dict(sums)

    @torch.no_grad()
    def evaluate(self, parts: Iterable[Examples]) -> float:
        """The loss per target, routed as in inference."""
        self.model.eval()
        total, targets = 0.0, 0
        for part in parts:
            with self._computing():
                total += self.model.loss(*part)[0].item()
            targets += part.target_count
        return total / max(targets, 1)

    def is_sound(self, probe: Examples) -> bool:
        """Whether training could go on from here. Finite gradients can carry the weights to where it cannot."""
        measures = [self.accumulate([probe])["loss"], self._gradient_norm(), *map(torch.sum, self.state().values())]
        self.optimiser.zero_grad()
        return all(measure.isfinite() for measure in measures)

    def _gradient_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm([p.grad for p in self.parameters.values() if p.grad is not None])

    def _computing(self) -> torch.autocast:
        return torch.autocast(self.model.ops.device.type, torch.bfloat16, self.settings.precision == "bfloat16")

    def _set_policies(self, first: int) -> None:
        """They stay in place through the backward pass, so a recomputed layer routes as it did."""
        for layer, router in self.model.routers.items():
            policy = replace(self.policy, key=(self.settings.seed, self.steps_done, layer), first=first)
            router.policy = self.guards[layer].adjust(policy) if layer in self.guards else policy

    def _balance(self, sums: dict[str, Tensor]) -> dict[str, Any]:
        """Move the selection biases and the guards, and describe the routing. Lists have an entry per sparse layer."""
        layers = self.model.routers
        if not layers:
            return {}
        by_layer = {
            key: [sums[f"{key}.{layer}"] for layer in layers]
            for key in {name.split(".")[0] for name in sums} - {"loss"}
        }
        loads = [counts / counts.sum() for counts in by_layer["preferred"]]
        for router, counts in zip(layers.values(), by_layer["counts"], strict=True):
            if router.bias is not None:
                change = (counts.sum() - len(counts) * counts).sign().float()
                router.bias += self.settings.router.bias_rate * (change - change.mean())
        events = [(layer, guard.observe(sums[f"preferred.{layer}"])) for layer, guard in self.guards.items()]
        row = {
            "balance_loss": float(sum(by_layer["balance_loss"])) / len(layers),
            "z_loss": float(sum(by_layer["z_loss"])) / len(layers),
            "expert_load": [load.tolist() for load in loads],
            "load_std": [load.std(correction=0).item() for load in loads],
            "router_entropy": [entropy.item() for entropy in by_layer["entropy"]],
            "drop_rate": [
                (lost / n.sum()).item() for lost, n in zip(by_layer["dropped"], by_layer["counts"], strict=True)
            ],
        }
        if self.guards:
            row["guard_level"] = [guard.level.item() for guard in self.guards.values()]
            row["guard"] = [{"layer": layer, **event} for layer, event in events if event]
        return row


def learning_rate(settings: TrainingSettings, step: int) -> float:
    """Steps count from 1. The rate rises to its peak, and falls to `final_rate` of that at the last step."""
    assert settings.steps and settings.learning_rate
    warmup = math.ceil(settings.steps / 20) if settings.warmup_steps is None else settings.warmup_steps
    if step <= warmup:
        return settings.learning_rate * step / warmup
    done = (step - warmup) / (settings.steps - warmup)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}[settings.schedule]
    return settings.learning_rate * (settings.final_rate + (1 - settings.final_rate) * left)
