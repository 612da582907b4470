#!/usr/bin/env bash
# The training runs behind docs/results.md. From the repository's root, with the plot extra installed:
#
#   benchmarks/studies.sh STUDY [flags for the sweep, such as --jobs 1]
#
# The runs go to runs/STUDY, and each seed's final figures to benchmarks/results/STUDY.csv. The same command
# continues a study that was stopped. Seeds 1 to 3 are for reporting: tune on others.
set -euo pipefail

sweep() {
  python -m onefile_rl sweep --script "$1" --out "runs/$study" --seeds "${seeds[@]}" ${options[@]+"${options[@]}"} "${@:2}"
}

# Each agent with the default scaling, and with the clips that some studies use in its place.
ppo() { sweep ppo_continuous_action.py "$@"; }
sac() { sweep sac_continuous_action.py "$@"; }
ppo_clips() { ppo "$@" --obs-clip 3 --reward-clip 10; }
sac_clips() { sac "$@" --obs-clip 10 --reward-clip 10; }

fork() {
  mkdir -p "runs/$study"
  patch -o "runs/$study/$1.py" "$2_continuous_action.py" "examples/forks/$1.patch"
  sweep "runs/$study/$1.py" "${@:3}"
}

# The default preset on tuning seeds, and then with each FLAG=VALUE in turn.
undo_each() {
  local agent=$1 tasks=$2 steps=$3 seeds=(101 102 103) task flag
  for task in $tasks; do
    $agent --env-ids "$task" -- --total-timesteps "$steps"
    for flag in "${@:4}"; do
      $agent --env-ids "$task" --vary "${flag%=*}" "${flag#*=}" -- --total-timesteps "$steps"
    done
  done
}

main() {
  study=${1:-} options=("${@:2}") seeds=(1 2 3)
  local robots=(--env-ids HalfCheetah-v5 Ant-v5 Walker2d-v5 Humanoid-v5 Hopper-v5)
  case $study in
    ppo-scaling)
      ppo --env-ids Humanoid-v5 Hopper-v5 Ant-v5 -- --eval-every 0 ;;
    sac-scaling)  # The seeds and the budget of sac-defaults and sac-emphasis.
      seeds=(101 102 103)
      sac --env-ids Ant-v5 HalfCheetah-v5 -- --total-timesteps 2e5 --eval-every 0 ;;
    forks)
      fork trpo ppo --env-ids Hopper-v5 -- --eval-every 0
      fork discrete ppo --env-ids CartPole-v1 -- --total-timesteps 1e5
      fork crossq sac --env-ids Pendulum-v1 -- --total-timesteps 2e4 ;;
    ppo-1m | sac-1m)
      "${study%-1m}_clips" "${robots[@]}" -- ;;
    ppo-lambda)  # ppo-1m with the reference's λ.
      ppo_clips "${robots[@]}" -- --gae-lambda 0.95 ;;
    ppo-together)  # ppo-1m without the settings that show no gain one at a time, on the tasks that ppo-defaults lacks.
      ppo --env-ids Hopper-v5 Ant-v5 Humanoid-v5 -- --gamma 0.99 --no-recompute-adv --clip-vloss --obs-clip 10 \
        --reward-clip 10 --hidden-sizes 64 64 --activation tanh --init-gain 1.41421 --no-critic-layer-norm \
        --weight-decay 0 ;;
    ppo-others | sac-others)
      "${study%-others}_clips" --env-ids Pendulum-v1 Reacher-v5 InvertedDoublePendulum-v5 Swimmer-v5 -- ;;
    ppo-objectives)  # The paper's settings, but with its 2048 steps spread over 8 envs.
      local tasks=(--env-ids HalfCheetah-v5 Hopper-v5 Swimmer-v5) paper=(--preset reference --no-clip-vloss --num-envs 8)
      ppo "${tasks[@]}" --vary objective clip adaptive-kl -- "${paper[@]}"
      ppo "${tasks[@]}" --vary objective fixed-kl -- "${paper[@]}" --kl-coef 3
      ppo "${tasks[@]}" --vary objective none -- "${paper[@]}" || [ $? = 1 ]  # It may diverge: that is a result.
      python benchmarks/objectives.py "runs/$study" ;;
    ppo-defaults)  # Each departure from the reference, undone.
      undo_each ppo_clips 'HalfCheetah-v5 Walker2d-v5' 1e6 \
        learning-rate=3e-4 gamma=0.99 gae-lambda=0.95 clip-vloss=true recompute-adv=false \
        'hidden-sizes=64 64' log-std-init=0 activation=tanh init-gain=1.41421 critic-layer-norm=false weight-decay=0 \
        update-epochs=10 num-minibatches=32 num-envs=1 stagger-envs=false
      seeds=(101 102 103)
      ppo --env-ids HalfCheetah-v5 Walker2d-v5 --vary obs-clip 10 -- --reward-clip 10
      undo_each ppo_clips Pendulum-v1 2e5 scale-actions=false ;;  # It changes nothing where the bounds are ±1.
    sac-defaults)
      undo_each sac_clips 'HalfCheetah-v5 Walker2d-v5' 2e5 \
        n-step=1 action-emphasis=1 tau=0.005 policy-lr=3e-4 anneal-lr=false alpha-init=1 \
        entropy-per-dim=-1 norm-obs=false norm-reward=false actor-catch-up=true num-envs=1 'hidden-sizes=256 256' \
        updates-per-step=1 ;;
    sac-emphasis)  # The tasks that the setting is meant for: those with far more observations than actions.
      undo_each sac_clips 'Ant-v5 Humanoid-v5' 2e5 action-emphasis=1 ;;
    ppo-swimmer)  # Every episode lasts 1000 steps, so the envs stay in step unless they are staggered.
      undo_each ppo_clips Swimmer-v5 3e5 stagger-envs=false ;;
    ppo-delay)
      ppo_clips --env-ids examples.delayed:DelayedPendulum-v0 --vary obs-history 1 4 -- --total-timesteps 2e5 ;;
    sac-delay)
      sac_clips --env-ids examples.delayed:DelayedPendulum-v0 --vary obs-history 1 4 -- --total-timesteps 5e4 ;;
    ppo-small)
      ppo_clips --env-ids Pendulum-v1 examples.drone:Drone-v0 -- --total-timesteps 2e5 ;;
    sac-small)
      sac_clips --env-ids Pendulum-v1 examples.drone:Drone-v0 -- --total-timesteps 3e4 ;;
    *)
      echo "choose a study:" {ppo,sac}-{scaling,1m,others,defaults,small,delay} \
        ppo-{lambda,together,objectives,swimmer} sac-emphasis forks >&2
      exit 2 ;;
  esac
  python -m onefile_rl report "runs/$study"
  mkdir -p benchmarks/results
  cp "runs/$study/report/runs.csv" "benchmarks/results/$study.csv"
}

main "$@"
