defaults: [hog, _self_]

orientations: 10
