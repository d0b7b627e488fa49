# Holds the runs. The head and the learner's nodes mount it at once, so its storage class must allow ReadWriteMany.
# A run of an 8B model takes up to 400 GiB. `rlray plan` gives the figure for yours.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rlray-runs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
