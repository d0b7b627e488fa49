spec_version: 1
name: sums
runtime: fastapi
app: sums:app
