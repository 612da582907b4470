#!/usr/bin/env bash
# The training runs behind docs/results.md. From the repository's root, with the plot extra installed:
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

# The default presets of release 0.1.
ppo_0_1() {
  ppo "$@" --obs-clip 3 --reward-clip 10 --no-soap --steer-kl 0 --correlated-steps 0 --gamma 0.995 --gae-lambda 0.9 \
    --update-epochs 5 --log-std-init -0.9
}
sac_0_1() {
  sac "$@" --obs-clip 10 --reward-clip 10 --no-soap --recency 0 --no-critic-layer-norm --entropy-drop 0 \
    --warm-up-hold 1 --no-extend-horizon
}

fork() {
  mkdir -p "runs/$study"
  patch -o "runs/$study/$1.py" "$2_continuous_action.py" "examples/forks/$1.patch"
  sweep "runs/$study/$1.py" "${@:3}"
}

main() {
  study=${1:-} options=("${@:2}")
  read -ra seeds <<< "${SEEDS:-1 2 3}"
  local robots=(Humanoid-v5 Ant-v5 Walker2d-v5 Hopper-v5 HalfCheetah-v5) final=(--eval-every 0 --eval-episodes 100)
  case $study in
    ppo-1m)
      read -ra seeds <<< "${SEEDS:-11 12 13 14 15}"
      ppo --env-ids "${robots[@]}" Swimmer-v5 MountainCarContinuous-v0 -- --eval-every 0 ;;
    ppo-ablation)  # To compare with the same seeds of ppo-1m.
      read -ra seeds <<< "${SEEDS:-11 12 13}"
      ppo --env-ids Walker2d-v5 --vary soap false -- --eval-every 0
      ppo --env-ids Walker2d-v5 Hopper-v5 HalfCheetah-v5 --vary steer-kl 0 -- --eval-every 0
      ppo --env-ids Walker2d-v5 --vary gae-lambda 0.8 -- --eval-every 0
      ppo --env-ids HalfCheetah-v5 --vary gae-lambda 0.95 -- --eval-every 0
      ppo --env-ids Swimmer-v5 --vary extend-horizon false -- --eval-every 0
      ppo --env-ids MountainCarContinuous-v0 --vary correlated-steps 0 -- --eval-every 0 ;;
    ppo-easy)
      ppo --env-ids Reacher-v5 InvertedDoublePendulum-v5 Pendulum-v1 -- --eval-every 0 ;;
    sac-1m)  # Some 10 hours of one core, so it can be run in parts: TASKS='Ant-v5 Reacher-v5' SEEDS=2.
      read -ra tasks <<< "${TASKS:-${robots[*]} Swimmer-v5 Reacher-v5}"
      sac --env-ids "${tasks[@]}" -- --compile "${final[@]}"
      python benchmarks/tally.py runs/sac-1m benchmarks/results/sac-1m.csv docs/images/sac-1m-steps.png
      return ;;
    sac-short)
      sac --env-ids MountainCarContinuous-v0 -- --compile --total-timesteps 1e5
      sac --env-ids Reacher-v5 InvertedDoublePendulum-v5 -- --compile --total-timesteps 2e5 "${final[@]}" ;;
    sac-ablation)  # MountainCar and Reacher are to compare with sac-short, and the runs of 1M steps with sac-1m.
      local short=(--compile --total-timesteps 1e5 "${final[@]}") longer=(--compile --total-timesteps 2e5 "${final[@]}")
      sac --env-ids HalfCheetah-v5 --vary soap true false -- "${short[@]}"
      sac --env-ids HalfCheetah-v5 --vary recency 0 -- "${short[@]}"
      sac --env-ids Ant-v5 --vary critic-layer-norm true false -- "${longer[@]}"
      sac --env-ids HalfCheetah-v5 --vary entropy-drop 0 -- "${short[@]}"
      sac --env-ids Ant-v5 Reacher-v5 --vary entropy-drop 0 -- "${longer[@]}"
      sac --env-ids Ant-v5 --vary soap false -- "${longer[@]}" --entropy-drop 0
      sac --env-ids HalfCheetah-v5 Humanoid-v5 Reacher-v5 --vary entropy-drop 0 --vary total-timesteps 1e6 \
        -- --compile "${final[@]}"
      sac --env-ids Swimmer-v5 --vary extend-horizon true false -- "${longer[@]}"
      sac --env-ids MountainCarContinuous-v0 --vary warm-up-hold 1 -- --compile --total-timesteps 1e5 ;;
    ppo-0.1 | sac-0.1)
      "${study%-0.1}_0_1" --env-ids "${robots[@]}" Swimmer-v5 Pendulum-v1 Reacher-v5 InvertedDoublePendulum-v5 -- ;;
    ppo-small)
      ppo --env-ids Pendulum-v1 examples.drone:Drone-v0 -- --total-timesteps 2e5
      ppo --env-ids examples.delayed:DelayedPendulum-v0 --vary obs-history 1 4 -- --total-timesteps 2e5 ;;
    sac-small)
      sac --env-ids Pendulum-v1 examples.drone:Drone-v0 -- --total-timesteps 3e4
      sac --env-ids examples.delayed:DelayedPendulum-v0 --vary obs-history 1 4 -- --total-timesteps 5e4 ;;
    forks)
      fork trpo ppo --env-ids Hopper-v5 -- --eval-every 0
      fork discrete ppo --env-ids CartPole-v1 -- --total-timesteps 1e5
      fork crossq sac --env-ids Pendulum-v1 -- --total-timesteps 2e4 ;;
    ppo-objectives)  # The paper's settings, but with its 2048 steps spread over 8 envs.
      local tasks=(--env-ids HalfCheetah-v5 Hopper-v5 Swimmer-v5) paper=(--preset reference --no-clip-vloss --num-envs 8)
      ppo "${tasks[@]}" --vary objective clip adaptive-kl -- "${paper[@]}"
      ppo "${tasks[@]}" --vary objective fixed-kl -- "${paper[@]}" --kl-coef 3
      ppo "${tasks[@]}" --vary objective none -- "${paper[@]}" || [ $? = 1 ]  # It may diverge: that is a result.
      python benchmarks/objectives.py "runs/$study" ;;
    *)
      echo "choose a study:" {ppo,sac}-{1m,ablation,small,0.1} ppo-{easy,objectives} sac-short forks >&2
      exit 2 ;;
  esac
  python -m onefile_rl report "runs/$study"
  mkdir -p benchmarks/results
  cp "runs/$study/report/runs.csv" "benchmarks/results/$study.csv"
}

main "$@"
