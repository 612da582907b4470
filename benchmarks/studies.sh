#!/usr/bin/env bash
# The training runs behind docs/results.md. From the repository's root, with the plot extra installed:
#
#   benchmarks/studies.sh STUDY [flags for the sweep, such as --jobs 1]
#
# The runs go to runs/STUDY, and each seed's final figures to benchmarks/results/STUDY.csv. The same command
# continues a study that was stopped. Seeds 1 to 3 are for reporting: tune on others.
set -euo pipefail

sweep() {
  local algorithm=$1
  shift
  python -m onefile_rl sweep --script "${algorithm}_continuous_action.py" --out "runs/$study" --seeds "${seeds[@]}" \
    ${options[@]+"${options[@]}"} "$@"
}

# The default preset on tuning seeds, and then with each FLAG=VALUE in turn.
undo_each() {
  local algorithm=$1 tasks=$2 steps=$3 seeds=(101 102 103) task flag
  for task in $tasks; do
    sweep "$algorithm" --env-ids "$task" -- --total-timesteps "$steps"
    for flag in "${@:4}"; do
      sweep "$algorithm" --env-ids "$task" --vary "${flag%=*}" "${flag#*=}" -- --total-timesteps "$steps"
    done
  done
}

main() {
  study=${1:-} options=("${@:2}") seeds=(1 2 3)
  case $study in
    ppo-1m | sac-1m)
      sweep "${study%-1m}" --env-ids HalfCheetah-v5 Ant-v5 Walker2d-v5 Humanoid-v5 Hopper-v5 ;;
    ppo-lambda)  # ppo-1m with the reference's λ.
      sweep ppo --env-ids HalfCheetah-v5 Ant-v5 Walker2d-v5 Humanoid-v5 Hopper-v5 -- --gae-lambda 0.95 ;;
    ppo-together)  # ppo-1m without the settings that show no gain one at a time, on the tasks that ppo-defaults lacks.
      sweep ppo --env-ids Hopper-v5 Ant-v5 Humanoid-v5 -- --gamma 0.99 --no-recompute-adv --clip-vloss --obs-clip 10 \
        --hidden-sizes 64 64 --activation tanh --init-gain 1.41421 --no-critic-layer-norm --weight-decay 0 ;;
    ppo-others | sac-others)
      sweep "${study%-others}" --env-ids Pendulum-v1 Reacher-v5 InvertedDoublePendulum-v5 Swimmer-v5 ;;
    ppo-objectives)  # The paper's settings, but with its 2048 steps spread over 8 envs.
      local tasks=(--env-ids HalfCheetah-v5 Hopper-v5 Swimmer-v5) paper=(--preset reference --no-clip-vloss --num-envs 8)
      sweep ppo "${tasks[@]}" --vary objective clip adaptive-kl -- "${paper[@]}"
      sweep ppo "${tasks[@]}" --vary objective fixed-kl -- "${paper[@]}" --kl-coef 3
      sweep ppo "${tasks[@]}" --vary objective none -- "${paper[@]}" || [ $? = 1 ]  # It may diverge: that is a result.
      python benchmarks/objectives.py "runs/$study" ;;
    ppo-defaults)  # Each departure from the reference, undone.
      undo_each ppo 'HalfCheetah-v5 Walker2d-v5' 1e6 \
        learning-rate=3e-4 gamma=0.99 gae-lambda=0.95 clip-vloss=true recompute-adv=false \
        'hidden-sizes=64 64' log-std-init=0 activation=tanh init-gain=1.41421 critic-layer-norm=false weight-decay=0 \
        obs-clip=10 update-epochs=10 num-minibatches=32 num-envs=1 stagger-envs=false
      undo_each ppo Pendulum-v1 2e5 scale-actions=false ;;  # It changes nothing where the bounds are ±1.
    sac-defaults)
      undo_each sac 'HalfCheetah-v5 Walker2d-v5' 2e5 \
        n-step=1 action-emphasis=1 tau=0.005 policy-lr=3e-4 anneal-lr=false alpha-init=1 \
        entropy-per-dim=-1 norm-obs=false norm-reward=false actor-catch-up=true num-envs=1 'hidden-sizes=256 256' \
        updates-per-step=1 ;;
    sac-emphasis)  # The tasks that the setting is meant for: those with far more observations than actions.
      undo_each sac 'Ant-v5 Humanoid-v5' 2e5 action-emphasis=1 ;;
    ppo-swimmer)  # Every episode lasts 1000 steps, so the envs stay in step unless they are staggered.
      undo_each ppo Swimmer-v5 3e5 stagger-envs=false ;;
    sac-rates)
      local plain=(--n-step 1 --action-emphasis 1 --num-envs 4 --total-timesteps 1e5)
      sweep sac --vary policy-lr 3e-4 --vary q-lr 1e-3 -- "${plain[@]}"
      sweep sac --vary policy-lr 1e-3 --vary q-lr 3e-4 -- "${plain[@]}" ;;
    ppo-delay)
      sweep ppo --env-ids examples.delayed:DelayedPendulum-v0 --vary obs-history 1 4 -- --total-timesteps 2e5 ;;
    sac-delay)
      sweep sac --env-ids examples.delayed:DelayedPendulum-v0 --vary obs-history 1 4 -- --total-timesteps 5e4 ;;
    ppo-small)
      sweep ppo --env-ids Pendulum-v1 examples.drone:Drone-v0 -- --total-timesteps 2e5 ;;
    sac-small)
      sweep sac --env-ids Pendulum-v1 examples.drone:Drone-v0 -- --total-timesteps 3e4 ;;
    *)
      echo "choose a study:" {ppo,sac}-{1m,others,defaults,small,delay} \
        ppo-{lambda,together,objectives,swimmer} sac-{emphasis,rates} >&2
      exit 2 ;;
  esac
  python -m onefile_rl report "runs/$study"
  mkdir -p benchmarks/results
  cp "runs/$study/report/runs.csv" "benchmarks/results/$study.csv"
}

main "$@"
