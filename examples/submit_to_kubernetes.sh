#!/usr/bin/env bash
# Takes the arguments of spark-submit, and ends with the driver's own exit status. In cluster mode
# on Kubernetes, spark-submit can end with 0 although the driver failed (SPARK-26365).
set -u
namespace="${NAMESPACE:-default}"
pod="adaptdiv-$(date -u +%Y%m%d%H%M%S)-$$"
trap 'kubectl delete pod "$pod" --namespace "$namespace" --ignore-not-found >&2' EXIT
trap 'exit 1' TERM INT

spark-submit --deploy-mode cluster \
  --conf "spark.kubernetes.namespace=$namespace" \
  --conf "spark.kubernetes.driver.pod.name=$pod" \
  --conf spark.kubernetes.submission.waitAppCompletion=true "$@" &
wait $!

kubectl logs "$pod" --namespace "$namespace" --tail 100
driver='{.status.containerStatuses[?(@.name=="spark-kubernetes-driver")]}'
status=$(kubectl get pod "$pod" --namespace "$namespace" \
  --output "jsonpath=${driver%\}}.state.terminated.exitCode}")
exit "${status:-1}"  # no status: the pod never ran, or was evicted
