import pytest

from testkit.envs import MultiRig, Rig, obs


def test_upstreams_episode_object_gives_true_answers():
    with Rig() as env:
        episode = env._get(env.start_episode("a"))
        assert (episode.cur_reward, episode.cur_info, episode.new_observation) == (0, {}, None)
        env.log_action("a", obs(4), 1)
        env.log_returns("a", 2, {"k": 1})
        env.log_returns("a", 3)
        episode.new_observation[0], episode.cur_info["k"] = 0, 0
        episode = env._episodes["a"]
        assert (episode.cur_reward, episode.cur_info, episode.new_observation[0]) == (5, {"k": 1}, 4)
        with pytest.raises(AttributeError, match=r"read-only\. Use log_returns"):
            episode.cur_reward = 0
        with pytest.raises(AttributeError, match=r"no `data_queue`.*open_episodes\(\)"):
            episode.data_queue  # noqa: B018
        pytest.raises(ValueError, env._get, "unknown")


def test_and_by_agent():
    with MultiRig() as env:
        env.log_action(env.start_episode("a"), {"x": obs(4)}, {"x": 1})
        env.log_returns("a", {"x": 2})
        assert (env._get("a").cur_reward_dict, env._get("a").new_observation_dict["x"][0]) == ({"x": 2}, 4)
