# A broker group of three. docs/reference/containers.md has the steps.
apiVersion: v1
kind: Service
metadata:
  name: mqcluster
spec:
  clusterIP: None
  # A broker is ready only once it has found the others, so their names must resolve before they are ready.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: mqcluster
  ports:
    - name: broker
      port: 9400
    - name: https
      port: 9480
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: mqcluster
spec:
  serviceName: mqcluster
  replicas: 3
  # The default starts the second pod once the first is ready, which alone it never is.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: mqcluster
  template:
    metadata:
      labels:
        app.kubernetes.io/name: mqcluster
    spec:
      automountServiceAccountToken: false
      # These would put variables that begin with MQCLUSTER_ in the environment.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: mqcluster
      containers:
        - name: broker
          image: mqcluster:0.2.0
          env:
            - name: POD
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: DOMAIN
              value: mqcluster.$(NAMESPACE).svc
          args:
            - join
            - --listen=0.0.0.0:9400
            - --advertise=$(POD).$(DOMAIN):9400
            - --peers=mqcluster-0.$(DOMAIN):9400,mqcluster-1.$(DOMAIN):9400,mqcluster-2.$(DOMAIN):9400
            - --http=0.0.0.0:9480
            - --credentials=/etc/mqcluster
            # Not the volume's root, which may hold lost+found.
            - --data-dir=/var/lib/mqcluster/data
          ports:
            - name: broker
              containerPort: 9400
            - name: https
              containerPort: 9480
          # /healthz asks nothing of the other brokers, so losing them never has this one restarted.
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # A rolling update goes on to the next broker only when this one votes and is up to date.
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /var/lib/mqcluster
            - name: credentials
              mountPath: /etc/mqcluster
              readOnly: true
      volumes:
        - name: credentials
          secret:
            secretName: mqcluster-server
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 20Gi
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: mqcluster
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: mqcluster
