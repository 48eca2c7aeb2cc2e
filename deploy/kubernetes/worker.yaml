# Needs a Secret named oncehop that holds RABBITMQ_URL and REDIS_URL. See docs/deployment.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: oncehop
spec:
  # No replicas here: each apply would undo the autoscaler's choice.
  selector:
    matchLabels:
      app.kubernetes.io/name: oncehop
  template:
    metadata:
      labels:
        app.kubernetes.io/name: oncehop
    spec:
      # SHUTDOWN_TIMEOUT_MS, and time to settle and disconnect after it.
      terminationGracePeriodSeconds: 40
      # A Service named redis would otherwise set REDIS_PORT to tcp://...
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: worker
          image: oncehop:0.1.0 # Your build of the Dockerfile.
          envFrom:
            - secretRef:
                name: oncehop
          env:
            - name: SHUTDOWN_TIMEOUT_MS
              value: "25000"
          ports:
            - name: status
              containerPort: 9464
          # The port opens before the worker connects, so no start-up probe is needed. Only an
          # event loop that is stuck for a minute fails this.
          livenessProbe:
            httpGet:
              path: /healthz
              port: status
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # No traffic comes this way. Readiness halts a rollout whose new pods cannot consume.
          readinessProbe:
            httpGet:
              path: /readyz
              port: status
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 100m
              memory: 256Mi
            limits:
              memory: 512Mi
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000 # The image's user, node. Kubernetes cannot verify a name.
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
