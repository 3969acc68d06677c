import pytest
import torch
from tiny import tiny_config, tiny_model
from training.runs import examples, learner_for

from transom.nn import RoutingPolicy
from transom.training.guard import Guard
from transom.training.settings import GuardSettings

EVEN, COLLAPSED = torch.tensor([25, 25, 25, 25]), torch.tensor([70, 15, 15, 0])


def events(guard, counts, steps):
    return [event for _ in range(steps) if (event := guard.observe(counts))]


def test_a_passing_imbalance_is_left_alone():
    guard, policy = Guard(GuardSettings(), 4, 1), RoutingPolicy()
    assert events(guard, COLLAPSED, 15) + events(guard, EVEN, 30) == []
    assert guard.adjust(policy) is policy


def test_it_steps_in_for_a_lasting_collapse_and_then_leaves():
    guard, policy = Guard(GuardSettings(), 4, 1), RoutingPolicy(noise=0.2)
    assert events(guard, COLLAPSED, 100) == [{"action": "steer", "hot": [0], "dead": []}]
    adjusted = guard.adjust(policy)
    assert adjusted.noise > policy.noise
    assert adjusted.steering.sign().tolist() == [-1, 1, 1, 1]
    assert adjusted.capacity_scale.tolist() == pytest.approx([2.8, 1, 1, 1])
    assert events(guard, EVEN, 100) == [{"action": "back off"}, {"action": "release"}]
    assert guard.adjust(policy) is policy
    assert events(guard, torch.tensor([33, 33, 34, 0]), 50) == [{"action": "steer", "hot": [], "dead": [3]}]


def test_a_collapsed_router_recovers_for_inference_and_drops_less_meanwhile():
    def run(enabled):
        model, generator = tiny_model(tiny_config(windows=(8,))), torch.Generator().manual_seed(0)
        model.embedding.weight += 0.3  # every token shares a direction, which two experts favour
        model.routers[0].weight.mul_(0.3).add_(torch.tensor([0.1, 0.1, -0.1, -0.1])[:, None])
        router = {"balance_loss": 0, "capacity_factor": 1.25}
        learner = learner_for(model, router=router, guard={"enabled": enabled, "patience": 3}, learning_rate=5e-3)
        starts = torch.randint(100, (50, 4, 1), generator=generator)
        rows = [learner.step([examples(*counting)]) for counting in ((starts + torch.arange(32)) % 100).tolist()]
        [routing] = model.eval()(examples(list(range(100))).batch)[1]
        return routing.counts.float().std(), sum(row["drop_rate"][0] for row in rows[:20])

    (spread, drops), (guarded_spread, guarded_drops) = run(False), run(True)
    assert guarded_spread < spread / 3
    assert guarded_drops < drops / 1.5
