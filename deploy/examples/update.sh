#!/bin/sh
# Write the examples again from the starter files, and copy the alert rules into the chart.
set -eu
cd "$(dirname "$0")"
unset LADDER_IMAGE CLUSTER_NAME
for target in gke karpenter; do
  cp "../starters/$target.yaml" "$target/ladder.yaml"
  uv run ladder render "$target/ladder.yaml" --target "$target" > "$target/rendered.yaml"
done
cp ../monitoring/rules.yaml ../chart/rules.yaml
