"""Fits a module's policy to recorded actions, and its value estimate to their returns."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.algorithms.sac.sac_learner import QF_PREDS, QF_TWIN_PREDS
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchSquashedGaussian
from ray.rllib.core.rl_module.apis import TargetNetworkAPI

from ...errors import UnsupportedError
from ...policies import structure
from ...policies.scaling import Scaling
from ..export.forward import best_action
from .conversion import Examples
from .exploration import Scatter
from .report import ImitationFit
from .sequences import Minibatch, Sequences
from .trainee import Trainee

_EPOCHS, _FEWEST_UPDATES, _MOST_UPDATES = 20, 600, 10_000
_REFRESH_EVERY = 25  # Updates, or one epoch if that is longer.
_MASKED = -1e7  # A log-probability below this is that of an action that the module forbids.
_LARGEST_PENALTY = 8.0  # In nats: what SAC's critic takes off for an action four deviations from the recorded one.
_PROGRESS_SECONDS = 2.0


class Imitation:
    """It changes the trainee's copy of the module."""

    def __init__(self, trainee: Trainee, module_id: str, examples: Sequence[Examples]) -> None:
        self._module_id = module_id
        self._module = trainee.modules[module_id]
        self._steps = sum(int(own.imitated.sum()) for own in examples)
        if not self._steps:
            raise ValueError(f"Every recorded action for {module_id!r} is a fallback, so there is none to imitate.")
        self._sequences = Sequences(self._module, examples)
        self._distribution = self._module.get_train_action_dist_cls()
        self._squashed = issubclass(self._distribution, TorchSquashedGaussian)
        actions = tree.map_structure(
            lambda *leaves: np.concatenate(leaves), *(own.columns[Columns.ACTIONS] for own in examples)
        )
        self._scatter = Scatter(self._module.action_space, actions, trainee.scaling_mode, self._squashed)
        self._scaling = Scaling(trainee.scaling_mode, self._module.action_space, within_bounds=True)
        self._temperature = trainee.temperature(module_id) if trainee.name == "SAC" else None
        returns = np.concatenate([own.returns for own in examples])
        self._mean_return = float(returns.mean())
        self._value_unit = max(float(returns.std()), 1.0)  # So that the values' loss does not swamp the actions'.

    def fit(self) -> ImitationFit:
        module, sequences = self._module, self._sequences
        per_epoch = math.ceil(len(sequences) / sequences.batch_size)
        updates = min(max(_EPOCHS * per_epoch, _FEWEST_UPDATES), _MOST_UPDATES)
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        optimizer = _optimizer(parameters)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
        module.train()
        self._start_values_at_mean_return(parameters)
        shown_at = -math.inf
        for update in range(updates):
            if time.monotonic() - shown_at > _PROGRESS_SECONDS:
                shown_at = time.monotonic()
                self._show(f"update {update} of {updates}")
            if update % max(_REFRESH_EVERY, per_epoch) == 0:
                sequences.refresh_states()
            optimizer.zero_grad()
            self._loss(sequences.draw()).backward()
            torch.nn.utils.clip_grad_norm_(parameters, 10.0, foreach=True)
            optimizer.step()
            schedule.step()
        if not all(parameter.isfinite().all() for parameter in parameters):
            raise ValueError(
                f"Fitting {self._module_id!r} has diverged, so the algorithm was left as it was. Scale the "
                "observations and rewards nearer to 1."
            )
        if isinstance(module, TargetNetworkAPI):  # Or the first updates would pull towards the old weights.
            for main, target in module.get_target_network_pairs():
                target.load_state_dict(main.state_dict())
        fit = self._measure()
        self._show(str(fit))
        return fit

    def _show(self, text: str) -> None:
        print(f"Imitating {self._steps} steps with {self._module_id!r}: {text}", file=sys.stderr, flush=True)

    def _loss(self, batch: Minibatch) -> Any:
        policy, values = self._forward(batch)
        loss = sum((value - batch.returns).square().mean() for value in values)
        if self._temperature is not None:
            loss = loss + self._ranking_loss(batch, policy)
        loss = loss / self._value_unit**2
        for weight, actions in self._scatter.targets(batch.actions):
            loss = loss - weight * (policy.logp(actions).clamp(min=_MASKED) * batch.imitated).mean()
        return loss

    def _ranking_loss(self, batch: Minibatch, policy: Any) -> Any:
        """SAC's actor climbs its critics, and a controller's recording shows them only one action in each state.

        Left to guess at the others, they would lead the actor away at once. So they are given the values for which the
        fitted policy is SAC's best: lower, by the temperature times the drop in log-probability.
        """
        others = self._scatter.far_from(batch.actions)
        with torch.no_grad():
            drop = self._log_density(policy, batch.actions) - self._log_density(policy, others)
        targets = batch.returns - self._temperature * drop.clamp(-_LARGEST_PENALTY, _LARGEST_PENALTY)
        return sum((value - targets).square().mean() for value in self._q_values(batch, others))

    def _log_density(self, policy: Any, actions: Any) -> Any:
        return policy.logp(actions.clamp(-0.99, 0.99) if self._squashed else actions)

    def _forward(self, batch: Minibatch) -> tuple[Any, list[Any]]:
        """The policy's distribution, and each critic's estimate for the recorded steps."""
        if self._temperature is None:
            output = self._module.forward_train(batch.inputs)
            values = [self._module.compute_values(batch.inputs, output.get(Columns.EMBEDDINGS))[batch.is_step]]
        else:
            output = self._module._forward_exploration(batch.inputs)  # The public method computes no gradients.
            values = self._q_values(batch, batch.actions)
        if Columns.ACTION_DIST_INPUTS not in output:
            raise UnsupportedError(
                f"{type(self._module).__name__} gives no way to compute a recorded action's log-probability. Have it "
                "return Columns.ACTION_DIST_INPUTS."
            )
        return self._distribution.from_logits(output[Columns.ACTION_DIST_INPUTS][batch.is_step]), values

    def _q_values(self, batch: Minibatch, actions: Any) -> list[Any]:
        """Those of each of SAC's critics. Its ``compute_q_values`` gives only the lower."""
        inputs = {**batch.inputs, Columns.ACTIONS: actions, Columns.NEXT_OBS: batch.inputs[Columns.OBS]}
        output = self._module.forward_train(inputs)
        values = [output[name] for name in (QF_PREDS, QF_TWIN_PREDS) if name in output]
        if actions.is_floating_point():
            return values
        return [own.gather(1, actions.long()[:, None])[:, 0] for own in values]

    def _start_values_at_mean_return(self, parameters: list[Any]) -> None:
        """Small updates would saturate the hidden layers long before an output had grown from 0 to, say, 100.

        So the mean return goes straight into the output's bias: the parameter that moves every estimate one for one.
        """
        biases = [parameter for parameter in parameters if parameter.dim() == 1]
        _, values = self._forward(self._sequences.draw())
        for value in values:
            slopes = torch.autograd.grad(value.mean(), biases, retain_graph=True, allow_unused=True)
            for bias, slope in reversed(list(zip(biases, slopes))):
                if slope is not None and slope.min() >= 0 and math.isclose(slope.sum(), 1, rel_tol=1e-4):
                    bias.data += self._mean_return - value.mean().item()
                    break

    def _measure(self) -> ImitationFit:
        self._module.eval()
        self._sequences.refresh_states()
        errors, agreements, value_errors = [], [], []
        with torch.no_grad():
            for batch in self._sequences:
                policy, values = self._forward(batch)
                value_errors += [value - batch.returns for value in values]
                best = self._as_deployed(best_action(policy))
                for own, recorded, width in zip(best, tree.flatten(batch.actions), self._scatter.ranges):
                    own, recorded = own[batch.imitated], recorded[batch.imitated]
                    if width is None:
                        agreements.append((own == recorded).flatten())
                    else:
                        errors.append(((own - recorded) / width).flatten())
        action_error = _root_mean_square(errors) if errors else None
        agreement = torch.cat(agreements).float().mean().item() if agreements else None
        return ImitationFit(self._steps, action_error, agreement, _root_mean_square(value_errors))

    def _as_deployed(self, actions: Any) -> list[Any]:
        """The leaves of these actions, clipped as a policy file clips them, and still on the policy's scale."""
        for_env = self._scaling([leaf.numpy() for leaf in tree.flatten(actions)])
        leaves = [np.array(leaf) for leaf in zip(*map(structure.splitter(self._module.action_space), for_env))]
        return list(map(torch.from_numpy, self._scaling.to_policy_scale(leaves)))


def _optimizer(parameters: list[Any]) -> Any:
    """Adam moves each weight about as far, so a layer with more inputs needs a lower rate to change as much."""
    rates = [min(0.01, 0.03 / math.sqrt(parameter[0].numel() if parameter.dim() else 1)) for parameter in parameters]
    by_rate = {rate: [p for p, own in zip(parameters, rates) if own == rate] for rate in rates}
    return torch.optim.Adam([{"params": own, "lr": rate} for rate, own in by_rate.items()], foreach=True)


def _root_mean_square(parts: list[Any]) -> float:
    return float(torch.cat(parts).square().mean().sqrt())
