# Answers a volume of pictures in four shards, two at a time. docs/predict.md explains it.
# Set the image and the two claims, then: kubectl apply --filename indexed-job.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: predict
spec:
  completionMode: Indexed
  completions: 4  # the same number as --shard-count below
  parallelism: 2
  backoffLimitPerIndex: 2
  podFailurePolicy:
    rules:
      # Status 2 is bad input, such as a damaged picture. Another attempt would meet it again.
      - action: FailIndex
        onExitCodes: {containerName: predict, operator: In, values: [2]}
      # An eviction does not count as an attempt.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: predict
          image: registry.example.com/team/model:tag
          # Each shard has its own file, which another attempt writes anew.
          command:
            - sh
            - -c
            - exec predict /model /pictures --shard-count 4 > "/answers/$JOB_COMPLETION_INDEX.jsonl"
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            # For a gpu image:
            # limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: pictures, mountPath: /pictures, readOnly: true}
            - {name: answers, mountPath: /answers}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: pictures
          persistentVolumeClaim: {claimName: pictures, readOnly: true}
        - name: answers
          persistentVolumeClaim: {claimName: answers}
        - name: tmp
          emptyDir: {}
