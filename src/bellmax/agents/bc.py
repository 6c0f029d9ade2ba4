"""Behavioural cloning (Pomerleau 1988)."""

from jaxtyping import Array, PRNGKeyArray

from bellmax.agents.base import ONLINE_SETTINGS, RETURN_SETTINGS, Metrics, OffPolicyAgent
from bellmax.agents.batches import Batch
from bellmax.agents.optimizers import Trainable
from bellmax.data.specs import EnvSpec
from bellmax.maths.schedules import Clock, Schedule
from bellmax.models.heads import StochasticModel
from bellmax.networks.config import Network
from bellmax.settings import NonNegative

VALUE_SETTINGS = (*RETURN_SETTINGS, "reward_clip", "reward_scale", "n_step", "target_rate", "target_period")


class BC(OffPolicyAgent, without=ONLINE_SETTINGS + VALUE_SETTINGS):
    """Behavioural cloning of logged data: any action space.

    Maximizes the log-probability of the logged action.
    """

    learning_rate: NonNegative | Schedule = Schedule(start=1e-3)

    fit_gamma = False
    offline = True
    default_network = Network(hidden=(256, 256), activation="relu")
    default_batch_sizes = (256, 512)

    def init(self, spec: EnvSpec, key: PRNGKeyArray) -> Trainable[StochasticModel]:
        return self.trainable(StochasticModel(self.network, spec, key))

    def model(self, state: Trainable[StochasticModel]) -> StochasticModel:
        return state.model

    def update(
        self, state: Trainable[StochasticModel], batch: Batch, clock: Clock, key: PRNGKeyArray
    ) -> tuple[Trainable[StochasticModel], Metrics, Array]:
        def loss(model: StochasticModel) -> tuple[Array, tuple[Array, Array]]:
            policy = model(batch.inputs, batch.legal)
            policy_loss = batch.mean(-policy.log_prob(batch.action))
            # A density's logarithm has either sign, so priorities follow how far the action is from the likeliest.
            return policy_loss, (policy_loss, policy.log_prob(policy.mode()) - policy.log_prob(batch.action))

        state, (policy_loss, errors), norm = self.descend_and_measure(state, loss, clock)
        return state, {"policy_loss": policy_loss, "gradient_norm": norm}, errors
