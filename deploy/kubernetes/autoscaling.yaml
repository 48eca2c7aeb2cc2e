# Scales the Deployment on the depth of its queue. Needs KEDA, and no management plugin.
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: oncehop
spec:
  secretTargetRef:
    # KEDA takes one URL, and connects from its own namespace: give the broker's full DNS name.
    - parameter: host
      name: oncehop
      key: RABBITMQ_URL
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: oncehop
spec:
  scaleTargetRef:
    name: oncehop
  # Not 0: workers declare the queue and relay the outbox, and OncehopWorkerDown expects one.
  minReplicaCount: 1
  maxReplicaCount: 10
  triggers:
    - type: rabbitmq
      authenticationRef:
        name: oncehop
      metadata:
        protocol: amqp
        queueName: important-messages
        mode: QueueLength
        # Waiting messages per pod. Those in a worker's hands or in a delay queue do not count.
        value: "100"
