"""What a replica is asked to do in a rollout and in a rollback."""

from layerline.protocol.directive import UpgradePolicy
from layerline_operator.policy.replica_goal import ReplicaGoal
from support.rollouts import RolloutCluster


def test_the_new_models_check_and_deadline_do_not_block_a_rollback():
    cluster = RolloutCluster(2, check={"expect": "Paris"}, progressDeadlineSeconds=5).edit("b").step()
    back, forth = (
        ReplicaGoal(cluster.spec, cluster.stored, state, None, False, (), {}).upgrade_policy
        for state in cluster.stored.replicas.values()
    )
    assert (forth.check.expect, forth.progress_deadline_seconds) == ("Paris", 5)
    assert back == UpgradePolicy()
