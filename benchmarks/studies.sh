#!/usr/bin/env bash
# The studies in docs/results.md that are no part of the scorecard.
# From the repository's root, with the plot extra installed:
#
#   benchmarks/studies.sh STUDY [flags for the sweep, such as --jobs 1]
#
# The runs go to runs/STUDY, and each seed's final figures to benchmarks/results/STUDY.csv. The same command
# continues a study that was stopped. The seeds are for reporting, so tune on others; SEEDS='1 2' runs only those.
set -euo pipefail

sweep() {
  python -m onefile_rl sweep --script "$1" --out "runs/$study" --seeds "${seeds[@]}" ${options[@]+"${options[@]}"} "${@:2}"
}

ppo() { sweep ppo_continuous_action.py "$@"; }
sac() { sweep sac_continuous_action.py "$@"; }

fork() {
  mkdir -p "runs/$study"
  patch -o "runs/$study/$1.py" "$2_continuous_action.py" "examples/forks/$1.patch"
  sweep "runs/$study/$1.py" "${@:3}"
}

main() {
  study=${1:-} options=("${@:2}")
  read -ra seeds <<< "${SEEDS:-1 2 3}"
  case $study in
    ppo-small)
      ppo --env-ids Pendulum-v1 examples.drone:Drone-v0 -- --total-timesteps 2e5
      ppo --env-ids examples.delayed:DelayedPendulum-v0 --vary obs-history 1 4 -- --total-timesteps 2e5 ;;
    sac-small)
      sac --env-ids Pendulum-v1 examples.drone:Drone-v0 -- --total-timesteps 3e4
      sac --env-ids examples.delayed:DelayedPendulum-v0 --vary obs-history 1 4 -- --total-timesteps 5e4 ;;
    sac-ablation)  # Each ingredient is left out where it should matter. It is for tuning: give SEEDS='101 102'.
      local dense=(--env-ids Ant-v5 shimmy:dm_control/walker-run-v0) budget=(-- --total-timesteps 1e5 --eval-every 0)
      sac --env-ids shimmy:dm_control/{cartpole-swingup_sparse,hopper-stand}-v0 --vary noise-hold 16 1 "${budget[@]}"
      sac "${dense[@]}" "${budget[@]}"
      sac "${dense[@]}" --vary entropy-drop 0 "${budget[@]}"
      sac "${dense[@]}" --vary recency 0 "${budget[@]}"
      sac "${dense[@]}" --vary action-emphasis 1 "${budget[@]}"
      sac "${dense[@]}" --vary atoms 1 "${budget[@]}"
      sac "${dense[@]}" --vary critic-width 1 "${budget[@]}"
      sac "${dense[@]}" --vary pessimism 1 "${budget[@]}" ;;
    sac-noise)  # Held noise, where pushes must add up. Give SEEDS='101 102 103 104'.
      sac --env-ids Pendulum-v1 --vary noise-hold 16 1 -- --total-timesteps 9000 --learning-starts 1000 --batch-size 128 ;;
    sac-horizon)  # What the long horizon and the sums of rewards cost where nothing falls. Give SEEDS='101 102 103'.
      sac --env-ids HalfCheetah-v5 --vary gamma 0.995 0.99 -- --total-timesteps 1e5 --eval-every 0
      sac --env-ids HalfCheetah-v5 --vary n-step 1 -- --total-timesteps 1e5 --eval-every 0 ;;
    forks)
      fork trpo ppo --env-ids Hopper-v5 -- --eval-every 0
      fork discrete ppo --env-ids CartPole-v1 -- --total-timesteps 1e5
      fork crossq sac --env-ids Pendulum-v1 -- --total-timesteps 2e4 ;;
    recurrent)
      fork recurrent ppo --env-ids benchmarks.small_tasks:small/Cue-v0 -- --total-timesteps 1e5 --eval-episodes 100
      fork recurrent ppo --env-ids benchmarks.small_tasks:small/BlindPendulum-v0 -- --total-timesteps 3e5 --eval-episodes 100 ;;
    her)  # It needs gymnasium-robotics, and so MuJoCo 3.8.
      fork her sac --env-ids gymnasium_robotics:FetchReach-v4 -- --total-timesteps 2e4 --eval-episodes 100
      fork her sac --env-ids gymnasium_robotics:FetchPush-v4 -- --total-timesteps 5e5 --eval-episodes 100 --eval-every 0 ;;
    atari)
      fork atari ppo --env-ids ALE/Pong-v5 ;;
    go1)  # The velocity of its base is seen by the critic alone, or by neither network.
      local task=(--env-ids examples.go1:Go1-v0) budget=(-- --total-timesteps 5e5 --eval-episodes 20 --eval-every 0)
      ppo "${task[@]}" --vary critic-only velocity "${budget[@]}"
      ppo "${task[@]}" --vary wrappers examples.go1:without_velocity "${budget[@]}" ;;
    ppo-objectives)  # The paper's settings, but with its 2048 steps spread over 8 envs.
      local tasks=(--env-ids HalfCheetah-v5 Hopper-v5 Swimmer-v5) paper=(--preset reference --no-clip-vloss --num-envs 8)
      ppo "${tasks[@]}" --vary objective clip adaptive-kl -- "${paper[@]}"
      ppo "${tasks[@]}" --vary objective fixed-kl -- "${paper[@]}" --kl-coef 3
      ppo "${tasks[@]}" --vary objective none -- "${paper[@]}" || [ $? = 1 ]  # It may diverge: that is a result.
      python benchmarks/objectives.py "runs/$study" ;;
    *)
      echo "choose a study:" {ppo,sac}-small sac-{ablation,noise,horizon} ppo-objectives forks recurrent her atari go1 >&2
      exit 2 ;;
  esac
  python -m onefile_rl report "runs/$study"
  mkdir -p benchmarks/results
  cp "runs/$study/report/runs.csv" "benchmarks/results/$study.csv"
}

main "$@"
