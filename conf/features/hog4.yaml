defaults: [hog, _self_]

orientations: 4
